"""CoherentDQN and CoherentDDPG: SB3 algorithms whose critic is an ensemble, trained by LKTD's Kalman step."""

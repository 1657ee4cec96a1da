"""CoherentDQN: several chains of the Kalman step, which the environments follow in turn."""

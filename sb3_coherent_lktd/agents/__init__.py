"""CoherentDQN and CoherentDDPG: SB3 classes that choose the ensemble critic's encoding of actions, and its targets."""

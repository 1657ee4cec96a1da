"""An ensemble of critics that the Kalman step trains. It serves discrete and continuous actions, learning and evaluation."""

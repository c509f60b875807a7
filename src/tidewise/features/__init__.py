"""The one transform that training and serving share."""

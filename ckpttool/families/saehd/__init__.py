"""SAEHD, the family that most DeepFaceLab users train."""

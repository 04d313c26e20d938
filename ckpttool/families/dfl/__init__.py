"""DeepFaceLab's four families, and the networks that they share."""

"""Latent words models, with n-gram (LW) or recurrent (LRN) transitions."""

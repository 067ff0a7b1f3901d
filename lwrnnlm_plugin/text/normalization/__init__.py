"""Text normalization: from written form to the spoken form of transcripts."""

"""Lang directories, and the decoding graphs G, LG and HLG."""

"""The Hopper family: a persistent, warp-specialised kernel on TMA and wgmma, for sm_90a."""

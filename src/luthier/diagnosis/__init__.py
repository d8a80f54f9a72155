"""`luthier doctor`: what works on this machine."""

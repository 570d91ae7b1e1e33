"""Array and stream interop, tensor maps, the launcher, the compile report and the simulator entry point."""

"""The sweep file: what it may say, how it is read, and the sweeps that ship with ordsweep."""

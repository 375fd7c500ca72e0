"""The C++ part, in `cpp`. Each library is built when it is first needed, and none is required."""

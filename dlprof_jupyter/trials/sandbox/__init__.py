"""Keeps a copy of the user's code away from their files and from the network.

`kernel` enforces that, `wrappers` and `overlay` let a step that writes run all the same, and
`watching` stands in where the kernel cannot help. A process is put inside by `confinement`.
"""

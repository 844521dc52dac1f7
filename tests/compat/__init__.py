"""A program written against the first release, commit 8167e67. Every later release must pass it.

A failure here means that a change would break someone's program. So this folder is edited only for a
deliberate break whose upgrade step is in CHANGELOG.md. It uses only the public interface, and lets a release
add to that interface and reword its messages. `topology.toml` is a file for that release, and `results.json`
was written by it.
"""

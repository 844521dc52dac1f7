"""The grammars of custom tools' inputs, which clients give in Lark or as a regular expression.

llguidance reads both, but not inside a call. Its lexer never goes back, so a client's terminal can swallow
the tag that ends the input, and in a JSON string characters have other spellings. So a grammar is read into
expressions (`regexes.py`, `lark.py`), and written again as one terminal for the whole input (`terminal.py`).
"""

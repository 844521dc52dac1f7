"""A grammar for patches in the format of Codex's apply_patch tool, and a patch that is awkward to spell."""

GRAMMAR = """
start: "*** Begin Patch" LF file+ "*** End Patch" LF?
file: "*** Add File: " path ("+" /(.*)/ LF)+ -> added
    | "*** Delete File: " path
    | "*** Update File: " path (("@@" | "@@ " /(.+)/ | ("+" | "-" | " ") /(.*)/) LF)*
path: /(.+)/ LF

%import common.LF
"""
PATCH = """*** Begin Patch
*** Update File: src/José.c
@@ int main()
-puts("a\\n\\\\");\r
+\tif (a < b) puts("</parameter> </tool_call> 🦩 \\u00e9\\"}}");
 <parameter=x>
*** End Patch
"""

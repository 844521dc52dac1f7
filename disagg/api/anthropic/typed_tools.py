"""Schemas for the tools that a client runs, but names only by a type such as `bash_20250124`.

Claude was trained on these tools. Any other model must be shown them.
"""

from disagg.api.tools import Json


def _field(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _tool(description: str, required: list[str], **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": required}
    return {"description": description, "input_schema": schema}


def _file_commands(*more: str, inserted: str = "insert_text") -> Json:
    """Returns the parameters that the text editor tools and the memory tool share.

    `more` has further commands, and `inserted` is the name of the parameter that holds the text to insert.
    """
    parameters = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *more]},
        "path": _field("string", "The file. For view, it may be a directory."),
        "view_range": _field("array", "For view: the first and the last line, from 1. -1 is the end.")
        | {"items": {"type": "integer"}},
        "file_text": _field("string", "For create: the whole text of the file."),
        "old_str": _field("string", "For str_replace: the exact text to replace. It must occur once."),
        "new_str": _field("string", "For str_replace: the text to put in its place."),
        "insert_line": _field("integer", "For insert: the line after which the text goes. 0 is the start."),
    }
    other_use = parameters.get(inserted, {}).get("description", "")
    return parameters | {inserted: _field("string", f"{other_use} For insert: the text to add.".lstrip())}


_BASH = _tool(
    "Runs a command in a bash shell, which keeps its state between calls.",
    [],
    command=_field("string", "The command to run."),
    restart=_field("boolean", "Set to true, with no command, to start a new shell."),
)
_EDITS = "Views, creates and edits text files."
_FIRST_EDITOR = _tool(_EDITS, ["command", "path"], **_file_commands("undo_edit", inserted="new_str"))
_MEMORY = _tool(
    "Keeps notes in files under /memories, which outlast this conversation. View /memories before you begin "
    "a task, and write down what you will need later.",
    ["command"],
    **_file_commands("delete", "rename"),
    old_path=_field("string", "For rename, in place of path: the present name."),
    new_path=_field("string", "For rename: the new name."),
)

TYPED_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "memory_20250818": _MEMORY,
    "text_editor_20241022": _FIRST_EDITOR,
    "text_editor_20250124": _FIRST_EDITOR,
    "text_editor_20250429": _tool(_EDITS, ["command", "path"], **_file_commands(inserted="new_str")),
    "text_editor_20250728": _tool(_EDITS, ["command", "path"], **_file_commands()),
}

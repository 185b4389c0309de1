import pytest


@pytest.fixture
def edit(tools):
    async def call(command, path="/testbed/f", **arguments):
        return (await tools.call("str_replace_editor", {"command": command, "path": path, **arguments})).text

    return call


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"all:\n\tcc a.c\n\techo ok", "a.c", "b.c", b"all:\n\tcc b.c\n\techo ok"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"a\r\nb\nc\r", "b", "x", b"a\r\nx\nc\r"),
        (b"\xef\xbb\xbf\xff\x00 old \xe9\n\n", "old", "né", b"\xef\xbb\xbf\xff\x00 n\xc3\xa9 \xe9\n\n"),
        (b"keep gone", " gone", None, b"keep"),
    ],
)
async def test_replace_changes_only_what_was_asked(sandbox, edit, before, old, new, after):
    await sandbox.write_file("/testbed/f", before)
    assert "Edited" in await edit("str_replace", old_str=old, new_str=new)
    assert await sandbox.read_file("/testbed/f") == after
    await edit("undo_edit")
    assert await sandbox.read_file("/testbed/f") == before


@pytest.mark.parametrize(
    ("before", "line", "after"),
    [
        (b"a\nb\n", 0, b"x\na\nb\n"),
        (b"a\x0c\nb", 1, b"a\x0c\nx\nb"),
        (b"a\nb", 2, b"a\nb\nx"),
        (b"a\r\nb\r\n", 1, b"a\r\nx\r\nb\r\n"),
        (b"", 0, b"x\n"),
        (b"\xef\xbb\xbfa\r\n", 0, b"\xef\xbb\xbfx\r\na\r\n"),
    ],
)
async def test_insert(sandbox, edit, before, line, after):
    await sandbox.write_file("/testbed/f", before)
    await edit("insert", insert_line=line, new_str="x")
    assert await sandbox.read_file("/testbed/f") == after


async def test_mode_and_links_stay(sandbox, edit):
    await sandbox.exec("echo a >real; chmod 751 real; ln -s real f")
    await edit("str_replace", old_str="a", new_str="b")
    assert (await sandbox.exec("stat -c %a real; readlink f; cat real")).text == "751\nreal\nb\n"


async def test_create_view_and_undo_with_an_odd_path(sandbox, edit):
    path = "new dir/$(touch x) 'é'\n-f"
    await edit("create", path, file_text="one\ntwo\nthree\n")
    assert await edit("view", path, view_range="[2, -1]") == "     2\ttwo\n     3\tthree"
    assert "new dir/\nnew dir/$(touch x)" in await edit("view", "/testbed")
    await edit("undo_edit", path)
    assert (await sandbox.exec("find . -type f")).text == ""


@pytest.mark.parametrize(
    ("command", "arguments", "said"),
    [
        ("str_replace", {"old_str": "aa"}, "more than once"),
        ("str_replace", {"old_str": "z"}, "does not occur"),
        ("str_replace", {}, "needs old_str"),
        ("insert", {"new_str": "x", "insert_line": 9}, "from 0 to 1"),
        ("view", {"view_range": [5, 6]}, "has 1 lines"),
        ("view", {"view_range": [1]}, "two numbers"),
        ("view", {"path": "/nowhere"}, "no such file"),
        ("view", {"path": "/dev/zero"}, "not a regular file"),
        ("create", {"path": "/testbed", "file_text": ""}, "folder"),
        ("create", {"path": "/proc/x/y", "file_text": "x" * 300_000}, "cannot write"),
        ("create", {"filetext": ""}, "Did you mean 'file_text'"),
        ("undo_edit", {}, "no edit"),
        ("delete", {}, "'view'"),
    ],
)
async def test_a_wrong_call_is_an_observation_and_changes_nothing(sandbox, edit, command, arguments, said):
    await sandbox.write_file("/testbed/f", b"aaa\n")
    text = await edit(command, **arguments)
    assert text.startswith("Error") and said in text
    assert await sandbox.read_file("/testbed/f") == b"aaa\n"


async def test_it_works_after_every_process_was_killed(tools, edit):
    await edit("create", file_text="a")
    await tools.call("shell", {"command": "kill -9 -1"})
    assert await edit("view") == "     1\ta"


async def test_unknown_tools_and_endings(tools):
    assert "Did you mean 'shell'" in (await tools.call("shel", {})).text
    assert "command" in (await tools.call("shell", {"command": 5})).text
    assert (await tools.call("finish", {"answer": "x"})).ends_episode

def patched(source, diff):
    """The source with one diff of the docs applied."""
    before, after = (
        "".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-"
    )
    assert source.count(before) == 1, before
    return source.replace(before, after)

from dare_domainbed.progress import progress_bar


def test_nested_bars_write_no_cursor_codes_to_a_log(capsys):
    for _ in progress_bar(range(2), "Outer"):
        with progress_bar(total=2, desc="Inner", leave=False) as inner:
            inner.refresh()
    log = capsys.readouterr().err
    assert "Inner" in log
    assert "\x1b" not in log

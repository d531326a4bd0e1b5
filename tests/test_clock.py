"""Parsing start times from file names."""

from datetime import datetime

import pytest

from hearabouts.audio.clock import parse_start_time_from_name


@pytest.mark.parametrize(
    ("name", "expected_time"),
    [
        ("2026-03-14 05.30.00 PM.m4a", "17:30:00"),
        ("2026-03-14 05.30.00 AM.m4a", "05:30:00"),
        ("2026-03-14 12.30.00 AM.m4a", "00:30:00"),
        ("2026-03-14 12.30.00 PM.m4a", "12:30:00"),
        ("Screen Recording 2026-03-14 at 5.30.07\N{NARROW NO-BREAK SPACE}PM.mov", "17:30:07"),
        ("2026-03-14 at 5.30 p. m..m4a", "17:30:00"),
        ("2026-03-14 05.30.00.250 P.M..wav", "17:30:00"),
        ("20260314_053000pm_site3.wav", "17:30:00"),
        ("2026-03-14 05h30m00s PM.wav", "17:30:00"),
        ("2026-03-14 5h30m PM.wav", "17:30:00"),
        ("2026-03-14 05-30-00-123 PM.wav", "17:30:00"),
        ("20260314_053000_123_PM.wav", "17:30:00"),
        ("20260314_053000123PM.wav", "17:30:00"),
        ("2026-03-14 05.30.00 (PM).wav", "17:30:00"),
        ("2026-03-14 12.30.00 [am].wav", "00:30:00"),
        ("2026-03-14 05.30.00 - PM.wav", "17:30:00"),
        ("2026-03-14 05.30.00  PM.wav", "17:30:00"),
        ("20260314_130500_123_PM.wav", "13:05:00"),
        ("2026-03-14 at 17.30.00.opus", "17:30:00"),
        ("20260314_173000_PM.wav", "17:30:00"),
        ("20260314_053000_PM01.wav", "05:30:00"),
        ("20260314_123000_amsterdam.wav", "12:30:00"),
    ],
)
def test_parse_start_time_from_name_applies_am_and_pm(name, expected_time):
    assert parse_start_time_from_name(name) == datetime.fromisoformat(f"2026-03-14T{expected_time}")

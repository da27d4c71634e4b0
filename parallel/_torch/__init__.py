"""Every use that parallel makes of a private or experimental torch interface."""

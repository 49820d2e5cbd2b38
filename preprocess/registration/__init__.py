"""Deforms a template or a shape model onto raw scans, and transfers its landmarks."""

"""Alerts: what raises and ends each, their record, and their delivery."""

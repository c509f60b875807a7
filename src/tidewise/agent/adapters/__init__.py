"""One thin module for each server, framework and client. All of them go through `Request` or `Call`."""

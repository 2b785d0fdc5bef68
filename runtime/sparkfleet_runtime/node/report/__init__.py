"""What a node gives to a bug report. It only reads, and the controller takes out what is private."""

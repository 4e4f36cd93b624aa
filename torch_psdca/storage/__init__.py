"""What is stored: the format, its migrations, checkpoint files and the names in pickles."""

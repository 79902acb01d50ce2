"""Text for people and spreadsheets, which the commands, a running job and the browser share."""

"""What the database says, for people: explanations and the HTML report."""

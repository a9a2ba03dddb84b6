"""From a user's files to one packed Dataset, and its splits. No torch here."""

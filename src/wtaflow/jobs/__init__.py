"""`improve`: train a model's rivals for equal time, search and judge them alike, and ship the winner."""

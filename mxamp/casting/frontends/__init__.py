"""What runs inside MXNet's calls while casting is on: a file for each kind of call."""

"""What the user asks for: scopes, exclusions and cast models; and the front ends that follow it."""

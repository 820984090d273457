"""The Python interface at the level of text. It reads requests and parses replies with the server's code."""

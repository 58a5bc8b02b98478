"""What the tests share. It needs only the standard library, and none of Tonsor's own code."""

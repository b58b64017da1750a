"""What the user asked to see of the boards, as a document."""

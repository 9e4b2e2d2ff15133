"""Message histories: tool calls and their answers, unfinished replies, repair and fresh ids."""

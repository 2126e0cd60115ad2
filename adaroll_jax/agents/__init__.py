"""Programs that call OpenAI's chat API, and the server that answers them."""

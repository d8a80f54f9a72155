"""The web page: a client of recipes and run directories, built with Gradio."""

"""The web demo. Drawing, racing and the checks work without Gradio."""

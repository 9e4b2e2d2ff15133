"""All that LangGraph and LangChain do not document, with a file for each use.

Whatever is not as expected here raises an error that names the versions, at its first use. Nothing goes on unbounded.
"""

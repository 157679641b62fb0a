"""The Python functions behind the commands, which `unirank` exports."""

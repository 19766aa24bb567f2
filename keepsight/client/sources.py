"""Videos, folders, cameras and streams as frames for a session."""

from keepsight.media.sources import Source, open_source

__all__ = ["Source", "open_source"]

"""The built-in engine: a pool of slots on the devices, and a cache of prompts."""

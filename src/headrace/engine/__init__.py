"""Requests, the scheduler that batches them, and the engines that own it."""

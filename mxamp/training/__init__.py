"""Trainers, Modules and optimizers under loss scaling."""

"""The evidence that a medical journal asks for: referral, calibration, ranges of grades, subgroups and errors.

Everything is calculated from answers for single images, and comes with an interval that counts patients. `findings`
puts it together. Nothing here draws or formats anything.
"""

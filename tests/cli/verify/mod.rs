//! What `verify` finds in damaged fixtures, and what it says that it checked.

//! Fresh repositories, against their tools' own restores.

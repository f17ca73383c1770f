//! The layout of gin.

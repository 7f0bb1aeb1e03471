mod launch;
mod rmp;

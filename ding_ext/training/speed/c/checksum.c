/* Of the sources, so that a build which is older than they are is not used. */
const unsigned checksum = CHECKSUM;

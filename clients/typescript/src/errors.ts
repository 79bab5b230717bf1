/** What can go wrong. A check while Penstock is away is no error. */

/** The base of this package's errors. */
export class PenstockError extends Error {
  override name = this.constructor.name;
}

/** Penstock has refused the call as malformed, too large or not permitted, or a settle for its amounts. */
export class Refused extends PenstockError {}

/** No attempt at a settle was confirmed. The estimate may stay, and the slots wait for `hold`. */
export class Unsettled extends PenstockError {}

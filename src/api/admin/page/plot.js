// A rule's last minutes, as a small plot.

import { make, note } from './dom.js';
import { rate } from './format.js';

/**
 * Each plot has its own scale, so it is labelled with its peak.
 * @param {Rates} rates
 */
export function plot({ now, calls, refused }) {
  const peak = Math.max(...calls, Object.values(now).reduce((sum, part) => sum + part));
  if (peak === 0) return [];
  /**
   * @param {string} className
   * @param {number[]} points
   */
  const area = (className, points) => {
    const steps = points.flatMap((point, x) => [x, x + 1].map((edge) => `${edge},${(1 - point / peak).toFixed(3)}`));
    return make('polygon', { class: className, points: `0,1 ${steps.join(' ')} ${points.length},1` });
  };
  const frame = { viewBox: `0 0 ${calls.length} 1`, preserveAspectRatio: 'none', role: 'img', 'aria-label': 'Calls, with denials in red' };
  return [make('svg', frame, area('calls', calls), area('refused', refused)), note(`peak ${rate(peak)}/s`)];
}
